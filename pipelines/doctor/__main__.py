from omnigrpo.infra.doctor_spec import DoctorSpec
from omnigrpo.pipelines.doctor.examination import main
from omnigrpo.pipelines.harness import run_job

run_job(main, DoctorSpec)
