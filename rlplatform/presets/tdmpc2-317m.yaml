# TD-MPC2 with the paper's model of 317M parameters. Set env.id. No results.
preset: tdmpc2
model: {latent: 1376, hidden: 4096, encoder_hidden: 4096, encoder_layers: 5, q_count: 8}
