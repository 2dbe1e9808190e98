# ActionDiffusion's settings for NIV. Set dataset.path. Needs a GPU, and has no measured results.
preset: pdpp-niv
lr: 1e-4  # for a horizon of 3; the paper has 3e-4 for 4
model: {denoiser: actiondiffusion, attention: true, width: 256, multipliers: [1, 2, 4, 8]}
noise: {mask: multi, form: released}
