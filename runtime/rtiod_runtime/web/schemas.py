"""Request and response models that several modules share. The OpenAPI description is generated from them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

Xyxy = Annotated[
    tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat],
    Field(description="x1, y1, x2, y2 in the source's pixels"),
]
Thumbnail = Annotated[str, Field(pattern=r"^data:image/(jpeg|png);base64,[\w+/=]+$", max_length=20_000)]


class StrictRequest(BaseModel):
    # With a misspelt "wrong" key ignored, a false positive would be taught as an example.
    model_config = ConfigDict(extra="forbid")


class BoxReference(StrictRequest):
    clip: str
    index: int = 0
    box: Xyxy | None = Field(default=None, description="If null, the whole image shows the object")
    thumbnail: str = Field(default="", description="A JPEG as a data URL; ignored in a request")


class DetectionRecord(BaseModel):
    name: str = Field(alias="class")
    score: float
    box: Xyxy
    track_id: int | None = Field(default=None, description="Only in streams")


class GuideStep(BaseModel):
    title: str = Field(max_length=80)
    text: str = Field(default="", max_length=400)
    pictures: list[Thumbnail] = Field(default=[], max_length=4)
    completed_by: Literal["teach"] | None = Field(default=None, description="A successful job that ends this step")
    completed_text: str = Field(default="", max_length=400, description="Replaces `text` when that job is done")


class Guide(BaseModel):
    steps: list[GuideStep] = Field(max_length=6)
    current: int = Field(default=0, ge=0)

    def complete_teaching_step(self) -> None:
        """Advance past the current step if teaching completes it."""
        if self.current < len(self.steps) and (step := self.steps[self.current]).completed_by == "teach":
            step.text = step.completed_text or step.text
            self.current += 1
