"""TD-MPC with one more loss: a decoder has to find the state in each latent."""

from torch import nn

from rlplatform import setting, tdmpc


class DecoderConfig(tdmpc.TDMPCConfig):
    decoder_weight: float = setting(1.0, "Weight of the decoder's loss.", resume="tunable", ge=0)


class DecoderAgent(tdmpc.FOWMAgent):
    @classmethod
    def make_model(cls, config, shapes, actions):
        model = super().make_model(config, shapes, actions)
        model.decoder = nn.Linear(config.model.latent, shapes["state"][0])
        return model

    def extra_losses(self, batch, latents):
        # The latents keep their gradients, so this trains the encoder and the dynamics too.
        error = (self.model.decoder(latents[:-1]) - batch.observations["state"][:-1]).square()
        return {"decoder": self.config.decoder_weight * (error.mean(-1) * batch.mask).mean()}


class DecoderTDMPC(tdmpc.TDMPC):
    Config = DecoderConfig
    Agent = DecoderAgent
