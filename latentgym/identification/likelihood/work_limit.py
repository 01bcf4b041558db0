"""The limit on the work of one search."""

import logging
import time

PROGRESS_INTERVAL = 5.0  # seconds

_logger = logging.getLogger("latentgym")


class WorkLimit:
    """Counts multiplications, not seconds, so that a result does not depend on the machine's load.

    A search creates its own limit, and no result holds it.
    """

    def __init__(self, total: float) -> None:
        self.total = total
        self.remaining = total
        self.is_reached = False
        self._start_time = time.monotonic()
        self._report_time = self._start_time

    def try_spend(self, work: float) -> bool:
        """Subtract `work` and return True, or else return False and mark the limit as reached."""
        self.is_reached |= work > self.remaining
        if self.is_reached:
            return False
        self._log_progress()
        self.remaining -= work
        return True

    def _log_progress(self) -> None:
        now = time.monotonic()
        if now - self._report_time < PROGRESS_INTERVAL:
            return
        self._report_time = now
        used_percent = 100 * min(1 - self.remaining / self.total, 1)
        # WARNING is the lowest level that Python prints without logging configuration.
        message = "latentgym: fitting for %.0f s; %.0f%% of the work limit is used."
        _logger.warning(message, now - self._start_time, used_percent)
