"""Run many seeded fault schedules of the round logic: python -m benchmarks.fault_schedules [COUNT]"""

import logging

import click

from tests.support.fault_simulator import FaultSchedule, run_fault_schedule


@click.command(help=__doc__)
@click.argument("schedule_count", metavar="[COUNT]", type=int, default=10_000)
@click.option("--first-seed", default=0)
def main(schedule_count: int, first_seed: int) -> None:
    logging.disable()
    failure_count = crash_count = step_count = discarded_count = key_share_count = 0
    for seed in range(first_seed, first_seed + schedule_count):
        schedule = FaultSchedule.from_seed(seed)
        try:
            simulator = run_fault_schedule(schedule)
        except Exception as error:
            failure_count += 1
            print(f"{schedule}: {error!r}", flush=True)
        else:
            crash_count += simulator.crash_count
            step_count += simulator.step_count
            discarded_count += simulator.discarded_round_count
            key_share_count += simulator.observer.revealed_key_count
    pass_count = schedule_count - failure_count
    print(f"{pass_count} passed, {failure_count} failed, with {crash_count:,} crashes in {step_count:,} steps")
    print(f"{key_share_count:,} shares of dropped clients' keys were revealed, and {discarded_count:,} sums discarded")
    raise SystemExit(bool(failure_count))


if __name__ == "__main__":
    main()
