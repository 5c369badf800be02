"""A real flow process, with real servers and jobs. The slower faults are in tests/system."""


def test_the_job_of_a_killed_flow_is_taken_over_in_the_same_mlflow_run(flows):
    flows.start_and_hold().process.kill()
    killed = flows.flow_run
    command = flows.start()
    command.watch(until=lambda: flows.flow_run != killed and flows.artifacts().get("progress") == 50)
    (flows.control / "hold").unlink()
    assert command.finish().json == {"steps": 6, "resumed_from": 0}, command.stderr
    assert len(flows.jobs) == 1
    flows.assert_whole(6)

    shown, tags = flows.artifacts(), flows.run.data.tags
    assert f"/runs/{flows.run.info.run_id}" in shown["mlflow-run"]
    assert tags["prefect.flow_run_id"] in tags["mlflow.note.content"]
    assert flows.run.info.run_name.startswith("scripted 20")
    assert shown["progress"] == 100
    assert "| train | built |" in shown["summary"] and "steps 6" in shown["summary"]
