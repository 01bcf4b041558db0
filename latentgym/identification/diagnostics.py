"""Stage 7: what a fit chose, and the evidence."""

from dataclasses import dataclass

from latentgym.core.validation import Array, Indices
from latentgym.identification.residuals import ResidualTests

JOINT = "joint"
BOX_JENKINS = "Box-Jenkins"
OUTPUT_ERROR = "output error"
REGULARIZED = "regularised ARX"
BETWEEN_JUMPS = "Box-Jenkins without jumps"
LIKELIHOOD_FITS = (JOINT, BOX_JENKINS)  # in the others, the plant does not maximise the final likelihood


@dataclass(frozen=True, eq=False)
class FitDiagnostics:
    sample_count: int
    run_count: int
    history: int
    max_lag: int  # the longest history tried
    orders: Indices  # of the joint models tried
    order_scores: Array  # their penalised -2 log-likelihood, above the best
    singular_values: Array  # of the hidden units, where noise alone reaches about 1
    feedthrough: bool
    intercept: bool
    feedback: bool
    status: str  # why the optimiser stopped
    model_class: str  # one of the constants above
    outlier_count: int
    residuals: ResidualTests
    warnings: tuple[str, ...] = ()  # they lead the summary
