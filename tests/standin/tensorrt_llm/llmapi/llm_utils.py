def download_hf_model(model, revision=None):
    """Only so that the hook `download` fits, as it does every release."""
    raise NotImplementedError("the stand-in loads no weights")
