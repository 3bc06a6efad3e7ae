"""The scripted backend, with engines that claim further abilities."""

from tabby_core.testing import ScriptedBackend


class CapableBackend(ScriptedBackend):
    """Its engines have the given attributes, such as `samplers`, and play their scripts whatever a job asks for."""

    def __init__(self, script="", *, max_batch_size=4096, **abilities):
        super().__init__(script, max_batch_size=max_batch_size)
        self._abilities = abilities

    def load(self, *arguments):
        engine = super().load(*arguments)
        vars(engine).update(self._abilities)
        return engine
