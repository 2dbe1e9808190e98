"""`rlplatform data record`: a policy's episodes, saved as a dataset."""
