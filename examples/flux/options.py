"""What the command was asked for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    hf_model: str
    prompt: str
    prompt2: str | None
    image_height: int
    image_width: int
    denoising_steps: int
    guidance_scale: float
    max_sequence_length: int
    batch_size: int
    seed: int
    position_offset: int
    fp16: bool
    bf16: bool
    passes: str | None
    check_steps: int
    min_psnr: float | None
    min_ssim: float | None
    max_drift: float | None
    benchmark_runs: int
    backend: str | None
    device: str
    timeout: float
    local_dir: Path | None
    compile_dir: Path
    output_dir: Path

    @property
    def dtypes(self) -> list[str]:
        """The narrow ones."""
        return ["fp16"] * self.fp16 + ["bf16"] * self.bf16
