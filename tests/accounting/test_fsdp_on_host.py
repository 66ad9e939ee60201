from stepwatch.segment.reader import read_folder

from support.site import needs_cpu_fsdp2

# FSDP's copy out of each all-gather takes 50 ms, as it can for a large model.
SLOW_COPIES = """
    import time, torch, stepwatch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group
    torch.distributed.init_process_group("gloo")
    copy_out = group.foreach_all_gather_copy_out
    group.foreach_all_gather_copy_out = lambda *args, **kwargs: time.sleep(0.05) or copy_out(*args, **kwargs)
    model = fully_shard(torch.nn.Linear(8, 8), mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
    stepwatch.start()
    stepwatch.watch(model)
    for _ in stepwatch.steps(range(30)):
        model(torch.ones(2, 8)).sum().backward()
    stepwatch.stop()
    torch.distributed.destroy_process_group()
"""


@needs_cpu_fsdp2
def test_fsdps_copies_are_own_time_and_its_collectives_are_waits(site):
    site.torchrun(SLOW_COPIES, 2).ends()
    views = read_folder(site.runtime)[0]
    assert len(views) == 2
    for view in views:
        breakdown = view.snapshot.breakdown
        assert breakdown.own_seconds >= 29 * 0.05
        assert breakdown.wait_seconds > 0
        assert breakdown.group_waits.regions == ["dp"]
