from pydantic import BaseModel, ConfigDict, Field


class LoraConfig(BaseModel):
    # The library drops a name that it does not know, and the tests should not.
    model_config = ConfigDict(extra="forbid")

    max_lora_rank: int = 64
    lora_target_modules: list[str] = Field(default_factory=list)
    max_loras: int | None = None
    max_cpu_loras: int | None = None
