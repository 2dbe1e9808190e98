# TD-MPC2 with the paper's model of 1M parameters. Set env.id. No results.
preset: tdmpc2
model: {latent: 128, hidden: 384, encoder_hidden: 256, encoder_layers: 2, q_count: 2}
