"""What a real rank holds, to compare with the plan."""

from tests.support.models import new_trainer


def held_by_this_rank(checkpoint, **keys):
    from megatron.core import parallel_state

    trainer = new_trainer(checkpoint, **keys)
    parameters = list(trainer.policy.parameters())
    held = {
        "weights": sum(parameter.nbytes for parameter in parameters),
        "gradients": sum(parameter.main_grad.nbytes for parameter in parameters if parameter.requires_grad),
        "optimizer": sum(tensor.nbytes for tensor in trainer.optimizer.state_tensors()),
    }
    place = {
        "tp": parallel_state.get_tensor_model_parallel_rank(),
        "cp": parallel_state.get_context_parallel_rank(),
        "ep": parallel_state.get_expert_model_parallel_rank(),
        "pp": parallel_state.get_pipeline_model_parallel_rank(),
        "dp": parallel_state.get_data_parallel_rank(),
    }
    return held, place
