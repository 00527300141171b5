from fedbn_sim.compare.variants import parse_variants
from tests.support.tasks import make_image_task


def test_parse_variants_applies_overrides_and_drops_options_of_another_method():
    task = make_image_task(train={"min_steps": 1}, method={"name": "fedwon", "clipping": 0.1})
    fedwon, fedavg = parse_variants("fedwon, fedavg+norm=layer+local_head+lr=0.5+augment=warp/flip+rounds=7", task)
    assert fedwon.task == task
    assert (fedavg.task.model.norm, fedavg.task.method.local_head, fedavg.task.rounds.count) == ("layer", True, 7)
    assert (fedavg.task.train.lr, fedavg.task.train.augment, fedavg.task.train.min_steps) == (0.5, ("warp", "flip"), 1)
