# The same for CrossTask's own "base" features, in crosstask_features. Has no measured results.
preset: pdpp-crosstask
steps: 12000
lr: 8e-4
dataset: {features: crosstask_features}
