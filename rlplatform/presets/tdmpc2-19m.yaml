# TD-MPC2 with the paper's model of 19M parameters. Set env.id. No results.
preset: tdmpc2
model: {latent: 768, hidden: 1024, encoder_hidden: 1024, encoder_layers: 3, q_count: 5}
