# TD-MPC2 with the paper's model of 48M parameters. Set env.id. No results.
preset: tdmpc2
model: {latent: 768, hidden: 1792, encoder_hidden: 1792, encoder_layers: 4, q_count: 5}
