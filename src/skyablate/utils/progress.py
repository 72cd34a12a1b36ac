"""The interface through which long operations report progress."""

TRAINING_STAGE = "Training"


class Reporter:
    """Discards every report. Subclasses write to the terminal, a pipe or a file."""

    def begin_job(self, job_index: int, job_count: int) -> None:
        """Report that the job with the zero-based `job_index` starts."""

    def report_progress(self, stage: str, completed: int, total: int, detail: str = "") -> None:
        """Report that `completed` of the `total` units of `stage` are finished."""

    def report_message(self, message: str) -> None:
        """Show `message` to the user."""
