# The demo, with the loss that examples/extra_loss.py adds. It is logged as train/decoder_loss.
preset: tdmpc-pendulum
experiment: examples.extra_loss:DecoderTDMPC
decoder_weight: 0.1
