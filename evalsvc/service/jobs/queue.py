"""Runs accepted jobs in order. What a stopped server left unfinished, the next one runs."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from starlette.exceptions import HTTPException

from evalsvc.service.jobs.folders import JobFolders
from evalsvc.service.jobs.job import Job, JobKind, JobProgress
from evalsvc.service.settings import ServerSettings
from evalsvc.service.task_process import TaskProcess
from evalsvc.system.child_process import ChildDied
from evalsvc.system.errors import BadInput, EvalsvcError, NotFound

MAX_CRASHES = 3
FINISHED_JOBS_KEPT = 1000

log = logging.getLogger("evalsvc")


class JobQueue:
    """Only acceptance and the end are written to disk, so there a running job is still queued.

    Readers take no lock, and so never wait for the disk: each `Job` is replaced whole.
    """

    def __init__(
        self, folder: Path, settings: ServerSettings, on_stored: Callable[[], None]
    ) -> None:
        self._folders = JobFolders(folder)
        self._settings = settings
        self._on_stored = on_stored
        self._jobs: dict[str, Job] = {}
        self._processes: dict[str, TaskProcess] = {}
        self._changed = threading.Condition()
        self._stopping = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self._folders.root.mkdir(parents=True, exist_ok=True)
        try:
            only_server = FileLock(self._folders.root / ".lock").acquire(timeout=0)
        except Timeout:
            raise BadInput(
                f"Another server is using {self._settings.db}. Use that one, or give another --db."
            ) from None
        with only_server:
            self._jobs = {job.job_id: job for job in self._folders.load()}
            runners = [threading.Thread(target=self._run_jobs) for _ in range(self._settings.jobs)]
            for runner in runners:
                runner.start()
            try:
                yield
            finally:
                with self._changed:
                    self._stopping = True
                    for process in self._processes.values():
                        process.kill()
                    self._changed.notify_all()
                for runner in runners:
                    runner.join()

    def jobs(self) -> list[Job]:
        """Oldest first."""
        return list(self._jobs.values())

    def job(self, job_id: str) -> Job:
        if job := self._jobs.get(job_id):
            return job
        raise NotFound(f"There is no job {job_id!r:.80}. /api/jobs lists them.")

    def require_room(self) -> None:
        if sum(not job.finished for job in self.jobs()) >= self._settings.max_queue:
            raise HTTPException(
                429,
                f"The queue is full: {self._settings.max_queue} jobs have yet to finish. "
                "Try again later, or cancel one.",
                {"retry-after": "30"},
            )

    def submit(
        self,
        kind: JobKind,
        checkpoints: tuple[str, ...],
        options: dict[str, Any],
        files: Mapping[str, BinaryIO],
    ) -> Job:
        job_id, is_race = uuid.uuid4().hex, kind == "selection"
        try:
            self._folders.add_uploads(job_id, files)
            with self._changed:
                self.require_room()
                job = Job(
                    job_id=job_id,
                    kind=kind,
                    checkpoint=None if is_race else checkpoints[0],
                    candidates=checkpoints if is_race else (),
                    options=options,
                    created_at=datetime.now(UTC),
                )
                self._folders.save(job)
                self._jobs[job_id] = job
                self._changed.notify()
        except BaseException:
            self._folders.remove(job_id)
            raise
        return job

    def cancel(self, job_id: str) -> Job:
        """A finished job stays as it is."""
        with self._changed:
            if not self.job(job_id).finished:
                if process := self._processes.get(job_id):
                    process.kill()
                self._folders.save(self._finish(job_id, state="cancelled"))
            return self._jobs[job_id]

    def _run_jobs(self) -> None:
        while job := self._take_job():
            ending = self._attempt(job)
            with self._changed:
                self._processes.pop(job.job_id, None)
                if self._still_running(job.job_id):
                    self._record(job, ending)

    def _take_job(self) -> Job | None:
        with self._changed:
            while not self._stopping:
                if job := next((job for job in self.jobs() if job.state == "queued"), None):
                    return self._change(job.job_id, state="running")
                self._changed.wait()
        return None

    def _attempt(self, job: Job) -> dict[str, Any]:
        """The fields that one try at the job changes."""

        def show(progress: Any) -> None:
            with self._changed:
                if self._still_running(job.job_id):
                    self._change(job.job_id, progress=JobProgress(**progress))

        options = job.options | self._settings.machine_options()
        try:
            with self._changed:
                if not self._still_running(job.job_id):
                    return {}
                process = self._processes[job.job_id] = TaskProcess(
                    job.kind,
                    {"upload": job.candidates or job.checkpoint, "options": options},
                    self._folders.uploads(job.job_id),
                )
            result = process.answer(show)
            self._on_stored()
            return {"state": "done", **result}
        except (ChildDied, OSError) as error:
            if job.crashes + 1 < MAX_CRASHES:
                return {"state": "queued", "crashes": job.crashes + 1}
            message = f"The job crashed {MAX_CRASHES} times. {error}"
            return {"state": "failed", "crashes": MAX_CRASHES, "message": message}
        except EvalsvcError as error:
            return {"state": "failed", "message": str(error)}

    def _record(self, job: Job, ending: dict[str, Any]) -> None:
        if ending["state"] == "queued":
            self._change(job.job_id, **ending)
            return
        try:
            self._folders.save(self._finish(job.job_id, **ending))
        except OSError as error:
            log.warning("Job %s will run again at the next start: %s", job.job_id, error.strerror)

    def _finish(self, job_id: str, **ending: Any) -> Job:
        finished = [job for job in self.jobs() if job.finished]
        for old in finished[: max(0, len(finished) + 1 - FINISHED_JOBS_KEPT)]:
            del self._jobs[old.job_id]
            self._folders.remove(old.job_id)
        return self._change(job_id, finished_at=datetime.now(UTC), **ending)

    def _still_running(self, job_id: str) -> bool:
        job = self._jobs.get(job_id)
        return not self._stopping and job is not None and job.state == "running"

    def _change(self, job_id: str, **changes: Any) -> Job:
        job = self._jobs[job_id] = Job.model_validate(dict(self._jobs[job_id]) | changes)
        return job
