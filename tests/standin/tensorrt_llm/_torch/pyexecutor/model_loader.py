from cpu_rig import weights


class ModelLoader:
    def __init__(self, spec_config):
        self.spec_config = spec_config

    def load(self, checkpoint_dir, checkpoint_loader):
        weights.read(checkpoint_dir, getattr(self.spec_config, "speculative_model_dir", None))
