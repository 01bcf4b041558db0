"""The stated limits. Input past one is refused before any work."""

MAX_CHANNELS = 200
MAX_HISTORY = 1_000
MAX_ORDER = 300  # delay states do not count
MAX_DELAY = 1_000
MAX_WINDOW_VALUES = 6_000  # (history + horizon) x channels
MAX_VALUES = 1_000_000_000  # rows x channels
MAX_FILE_BYTES = 4 * 2**30
