"""Jobs on disk. Each has a folder, and exists from the moment that its record is written."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from evalsvc.service.jobs.job import Job
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

RECORD = "job.json"

log = logging.getLogger("evalsvc")


class JobFolders:
    def __init__(self, root: Path) -> None:
        self.root = root

    def uploads(self, job_id: str) -> Path:
        return self.root / job_id / "uploads"

    def add_uploads(self, job_id: str, files: Mapping[str, BinaryIO]) -> None:
        for name, upload in files.items():
            with atomic_path(self.uploads(job_id) / name) as partial, partial.open("wb") as file:
                shutil.copyfileobj(upload, file)

    def save(self, job: Job) -> None:
        with atomic_path(self.root / job.job_id / RECORD) as partial:
            partial.write_text(job.model_dump_json(), encoding="utf-8")
        if job.finished:
            shutil.rmtree(self.uploads(job.job_id), ignore_errors=True)

    def remove(self, job_id: str) -> None:
        shutil.rmtree(self.root / job_id, ignore_errors=True)

    def load(self) -> list[Job]:
        """Every job, oldest first. Uploads that were cut off before acceptance are removed."""
        jobs = []
        for folder in filter(Path.is_dir, self.root.iterdir()):
            if not (folder / RECORD).exists():
                self.remove(folder.name)
                continue
            try:
                fields = json.loads((folder / RECORD).read_bytes())
                if fields["format_version"] > 2:
                    raise BadInput(f"{folder} is a job of a newer evalsvc. Upgrade evalsvc.")
                jobs.append(Job.model_validate(fields))
            except (ValueError, KeyError, TypeError):
                log.warning("The job in %s is damaged, and is left as it is.", folder)
        return sorted(jobs, key=lambda job: job.created_at)
