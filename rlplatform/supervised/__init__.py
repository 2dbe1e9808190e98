"""What supervised experiments share: data-parallel training, weight averaging and backbones."""
