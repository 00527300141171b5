from fedbn.methods.base import Method, TrainingPhase


class FedRep(Method):
    """Collins et al. 2021: train the local head with the body frozen, then the body with the head frozen."""

    option_keys = ("head_passes",)
    always_local_head = True

    def get_phases(self) -> list[TrainingPhase]:
        return [TrainingPhase("head", self.config.head_passes), TrainingPhase("body")]
