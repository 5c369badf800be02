"""The top-level recipe, which holds every section."""

from typing import Self

from pydantic import model_validator

from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.recipes.generation import CPU_BATCH_SIZE, EvaluateSettings, GenerationSettings
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.prompt import PromptSettings
from omnigrpo.core.recipes.release import GateSettings, PublishSettings, RetentionSettings
from omnigrpo.core.recipes.rewards import Metric, RewardSettings
from omnigrpo.core.recipes.section import Section, execution, section
from omnigrpo.core.recipes.sft import SftSettings
from omnigrpo.core.recipes.train import TrainSettings


class Recipe(Section):
    name: str = execution(
        "custom",
        "Names the MLflow experiment and the registered model.",
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$",
    )
    run_name: str | None = execution(
        None, "Names this run in MLflow and in `status`. Unset is the flow and the time.", max_length=100
    )
    model: ModelSettings = section(ModelSettings, "The starting checkpoint.")
    data: DataSettings = section(DataSettings, "The rows to train and evaluate on.")
    prompt: PromptSettings = section(PromptSettings, "How a row becomes the model's prompt.")
    rewards: RewardSettings = section(RewardSettings, "How responses are graded.")
    generation: GenerationSettings = section(GenerationSettings, "How rollouts are sampled.")
    sft: SftSettings = section(SftSettings, "The supervised warm-up before GRPO.")
    train: TrainSettings = section(TrainSettings, "The GRPO training run.")
    evaluate: EvaluateSettings = section(EvaluateSettings, "How models are scored.")
    publish: PublishSettings = section(PublishSettings, "Where the trained model is stored.")
    gate: GateSettings = section(GateSettings, "When the published model becomes the champion.")
    retention: RetentionSettings = section(RetentionSettings, "When old results are deleted.")
    cluster: ClusterSettings = section(ClusterSettings, "Where the stages run.")

    @model_validator(mode="after")
    def _stale_rollouts_are_corrected(self) -> Self:
        if self.generation.overlap and self.train.loss.importance_cap is None:
            raise ValueError(
                "generation.overlap trains on rollouts that are a step stale; "
                "correct for that by setting train.loss.importance_cap, often to 2"
            )
        return self

    @model_validator(mode="after")
    def _sampling_has_the_weights_precision(self) -> Self:
        if self.generation.precision == "bf16" and self.train.precision in ("fp32", "auto"):
            raise ValueError(
                f"generation.precision is bf16, but the engine reads weights in train.precision "
                f"({self.train.precision}); set generation.precision to auto"
            )
        return self

    @model_validator(mode="after")
    def _metric_exists(self) -> Self:
        try:
            self.rewards.check_judge(self.metric.reward)
        except ValueError as error:
            raise ValueError(f"evaluate.metric: {error}") from None
        return self

    @property
    def metric(self) -> Metric:
        return self.rewards.metric(self.evaluate.metric)

    @property
    def replays_routes(self) -> bool:
        """`train.router_replay`, with `auto` resolved."""
        asked = self.train.router_replay
        return self.generation.chosen_engine == "megatron" if asked == "auto" else asked

    @property
    def trainer_ranks(self) -> int:
        gpus = self.cluster.nodes * self.cluster.gpus_per_node
        return gpus - self.generation.own_devices if gpus else self.cluster.cpu_ranks

    @property
    def evaluation_engine_key(self) -> str:
        """The key that chooses evaluation's engine, for a message to name."""
        return "evaluate.engine" if self.evaluate.engine else "generation.engine"

    def for_evaluation(self) -> Self:
        """Return the recipe that evaluation runs: its `generation` is one replica of evaluation's engine."""
        nodes = self.cluster.nodes if self.evaluate.across_nodes else 1
        devices = nodes * (self.cluster.gpus_per_node or 1)
        generation = self.generation.for_evaluation(devices, self.evaluate.engine)
        batch_size = self.evaluate.batch_size or (None if self.cluster.gpus_per_node else CPU_BATCH_SIZE)
        evaluate = self.evaluate.model_copy(update={"batch_size": batch_size})
        return self.model_copy(update={"generation": generation, "evaluate": evaluate})

    @property
    def evaluation_nodes(self) -> int:
        """The nodes that evaluation's replica spans. Without GPUs, each has one rank."""
        return -(-self.for_evaluation().generation.replica_size // (self.cluster.gpus_per_node or 1))

    def for_sft(self) -> Self:
        """Return the recipe that the warm-up runs: on training's ranks, with no engine placed among them."""
        # An engine with devices of its own keeps them, as the layout may fit no other number of ranks.
        generation = GenerationSettings(engine="megatron", max_new_tokens=self.generation.max_new_tokens)
        changes = {"generation": generation} if self.generation.colocated else {}
        return self.model_copy(update={"train": self.sft.trainer_settings(self.train), **changes})
