"""`rlplatform export`: a trained model as files that run without rlplatform."""
