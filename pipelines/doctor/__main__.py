from omnigrpo.infra.jobs.specs import DoctorSpec
from omnigrpo.pipelines.doctor.main import main
from omnigrpo.pipelines.harness import run_job

run_job(main, DoctorSpec)
