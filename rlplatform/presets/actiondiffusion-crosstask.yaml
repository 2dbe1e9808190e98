# ActionDiffusion's settings for CrossTask. Set dataset.path. Needs a GPU, and has no measured results.
preset: pdpp-crosstask
model: {denoiser: actiondiffusion, attention: true, width: 512, multipliers: [1, 2, 4]}
noise: {mask: multi, form: released}
