"""Which head a loaded model is to learn, what that head must beat, or why there is none."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from localspec.drafters.kinds.eagle import EagleSpec
from localspec.drafters.resolve import DraftAccess
from localspec.errors import LocalspecError
from localspec.llm.pair import Pair
from localspec.plan.learning import has_mtp_head, head_to_start_from
from localspec.plan.load_plan import LoadPlan
from localspec.reporting import Reporter
from localspec.runtime.layout import Wiring
from localspec.store.files import name_for
from localspec.store.learned import HeadFolder
from localspec.train.plan import choose_taps


@dataclass(frozen=True)
class Student:
    plan: LoadPlan
    """This has the drafters that a learned head would replace."""
    start: EagleSpec | None
    """This head was published or trained, and is fine-tuned. Without one, a new head is made."""
    folder: HeadFolder
    rivals: str
    """This names the plan's drafters, since a head that beats some may lose to others."""

    @classmethod
    def of(cls, pair: Pair, model_folder: Path, reporter: Reporter) -> Self:
        plan = replace(pair.plan, drafters=pair.drafters)
        start = head_to_start_from(plan, DraftAccess.DISK, reporter)
        folder = HeadFolder(model_folder / (f"from-{name_for(start.key, 12)}" if start else "new"))
        rivals = [spec.key for spec in plan.drafters.specs], plan.drafters.lookup
        return cls(plan, start, folder, name_for(ascii(rivals), 12))

    @property
    def wiring(self) -> Wiring:
        """From little text, a new head learns more with late layers than with EAGLE-3's."""
        layers = self.plan.target.shape.layers
        late = (
            max(0, min(layers // 2, layers - 3)),
            max(0, min(3 * layers // 4, layers - 2)),
            layers - 1,
        )
        return self.start.wiring if self.start else Wiring(late)

    @property
    def obstacle(self) -> str | None:
        plan = self.plan
        if has_mtp_head(plan):
            return f"One user's replies cannot beat the MTP head of {plan.target.name}."
        if not plan.drafters.is_on:
            return "Drafting is off."
        if plan.machine.has_workers:
            return "A model on --rpc workers has no room for that."
        try:
            choose_taps(plan.target.files)
        except LocalspecError as error:
            return error.cause
        return None
