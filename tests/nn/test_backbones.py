import copy

import torch
from torch import nn

from rlplatform.nn.backbones import Pretrained, fold_batch_norms


def test_folded_batch_norms_give_the_same_features_and_gradients():
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    network = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2]))
    for norm in (x for x in network.modules() if isinstance(x, nn.BatchNorm2d)):
        for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(x, 0.2, 1)
    plain = Pretrained(network, [0.5] * 3, [0.25] * 3)
    fold_batch_norms(folded := copy.deepcopy(plain))
    pictures = torch.randint(256, (2, 3, 24, 32), dtype=torch.uint8)
    maps = [each.feature_map(pictures) for each in (plain, folded)]
    torch.testing.assert_close(*maps, atol=1e-4, rtol=1e-4)
    sum(maps).mean().backward()
    for name, weight in folded.named_parameters():
        assert name.endswith("convolution.weight")
        torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad)
