"""The checks of the `check` command, in dependency order.

The fields of `CheckReport`, `CheckFinding` and `PartitionLag`, and the subjects of the findings,
are the public output of `check --json`.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stream_rater.admin.check.audit import audit_ratings
from stream_rater.admin.lag import LagMonitor, open_lag_monitor
from stream_rater.events.topics import Topic
from stream_rater.kafka.acls import find_missing_acls
from stream_rater.kafka.client.connections import count_group_members, open_admin_client
from stream_rater.kafka.config import ClusterConfig
from stream_rater.kafka.topics import (
    COPY_LEDGER_HINT,
    MetadataByTopic,
    describe_existing_topics,
    find_ledger_replication_errors,
    find_topic_errors,
    find_topic_warnings,
)
from stream_rater.ledger.interfaces import LedgerReader
from stream_rater.ledger.records import LedgerError, LedgerRecord, decode_entry
from stream_rater.ledger.recovery import read_validated_checkpoint
from stream_rater.progress import ProgressCallback

_ACL_SUBJECT = "rights"
"""The public name of the ACL check."""
_HALT_SUBJECT = "pools"


class CheckResult(NamedTuple):
    """The result of one check."""

    success_message: str
    """Reported if it is not empty and there are no `errors`."""
    errors: list[str]
    warnings: list[str]


@dataclass
class CheckFinding:
    """One line of the report. `subject` names the check that produced it."""

    status: Literal["ok", "warning", "failed"]
    subject: str
    message: str


@dataclass
class PartitionLag:
    """The end offset and the consumer lag of an input or ledger partition."""

    topic: str
    partition: int
    end: int
    lag: int | None
    """The number of offsets not yet ingested (input) or published (ledger).

    None for a rejected ledger partition.
    """


@dataclass
class CheckReport:
    """The findings of all checks, and in `backlogs` the lag of each partition."""

    findings: list[CheckFinding] = field(default_factory=list)
    backlogs: list[PartitionLag] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)

    def add_result(self, subject: str, result: CheckResult) -> None:
        self.findings += [CheckFinding("failed", subject, error) for error in result.errors]
        self.findings += [CheckFinding("warning", subject, warning) for warning in result.warnings]
        if result.success_message and not result.errors:
            self.findings.append(CheckFinding("ok", subject, result.success_message))


async def check_cluster(
    cluster: ClusterConfig, with_audit: bool, progress: ProgressCallback
) -> CheckReport:
    """Run the checks, skipping those that a missing ACL or topic makes impossible.

    With `with_audit`, also audits the ratings if no check has failed, except for halted pools.
    """
    report = CheckReport()
    report.add_result("connection", await _check_connection(cluster))

    acl_errors = [f"missing ACL: {acl}" for acl in await find_missing_acls(cluster)]
    report.add_result(_ACL_SUBJECT, CheckResult("no required ACL is missing", acl_errors, []))
    if acl_errors:
        return report

    topics = await describe_existing_topics(cluster)
    report.add_result("topics", _check_topics(cluster, topics))
    if not topics.keys() >= {Topic.GAMES, Topic.COMMANDS, Topic.LEDGER, Topic.CHECKPOINTS}:
        if with_audit:
            error = "cannot audit, because an input, ledger or checkpoint topic does not exist"
            report.add_result("audit", CheckResult("", [error], []))
        return report

    report.add_result("workers", await _check_workers(cluster))
    async with open_lag_monitor(cluster, topics) as lag_monitor:
        await _measure_input_lag(lag_monitor, report)
        await _check_ledger(lag_monitor, topics, report)
    failed_subjects = {finding.subject for finding in report.findings if finding.status == "failed"}
    if with_audit and failed_subjects <= {_HALT_SUBJECT}:
        report.add_result("audit", CheckResult(*await audit_ratings(cluster, progress)))
    return report


async def _check_connection(cluster: ClusterConfig) -> CheckResult:
    async with open_admin_client(cluster) as admin_client:
        broker_count = len((await admin_client.describe_cluster())["brokers"])
    connection = f"{cluster.bootstrap_servers} over {cluster.security.protocol}"
    return CheckResult(f"{connection}; brokers up: {broker_count}", [], [])


def _check_topics(cluster: ClusterConfig, topics: MetadataByTopic) -> CheckResult:
    warnings = list(find_topic_warnings(topics))
    if missing_names := [cluster.add_prefix(topic) for topic in Topic if topic not in topics]:
        warnings.append(
            f"a worker will create {', '.join(missing_names)}, which requires the Create ACL"
        )
    success_message = f"the configuration of all {len(topics)} topics is safe" if topics else ""
    errors = [*find_topic_errors(topics), *find_ledger_replication_errors(topics)]
    return CheckResult(success_message, errors, warnings)


async def _check_workers(cluster: ClusterConfig) -> CheckResult:
    async with open_admin_client(cluster) as admin_client:
        worker_count = await count_group_members(
            admin_client, cluster.ledger_group_id, cluster.timeouts
        )
    if worker_count:
        return CheckResult(f"{worker_count} running", [], [])
    return CheckResult("", [], ["no worker is running"])


async def _measure_input_lag(lag_monitor: LagMonitor, report: CheckReport) -> None:
    """Add the lag of each input partition to `report`."""
    end_offsets = await lag_monitor.get_end_offsets(Topic.GAMES, Topic.COMMANDS)
    for input_partition, end_offset in sorted(end_offsets.items()):
        lag = await lag_monitor.get_ingest_lag({input_partition: end_offset})
        report.backlogs.append(
            PartitionLag(input_partition.topic, input_partition.partition, end_offset, lag)
        )


async def _check_ledger(
    lag_monitor: LagMonitor, topics: MetadataByTopic, report: CheckReport
) -> None:
    """Validate each ledger partition, and add the result and the lag to `report`.

    Validates the ledger against the checkpoint, and decodes only the first fetch of records after
    the checkpoint. No snapshot is loaded.
    """
    ledger_topic = topics[Topic.LEDGER]
    partition_count = ledger_topic.partition_count
    errors, halt_errors = [], []
    for partition in range(min(partition_count, topics[Topic.CHECKPOINTS].partition_count)):
        reader = lag_monitor.create_ledger_reader(partition)
        end_offset = (await reader.get_ledger_offsets()).end
        try:
            checkpoint = await read_validated_checkpoint(reader, partition_count)
            halt_errors += [
                f"partition {partition}: {halt.describe_failure()}"
                for halt in checkpoint.open_halts
            ]
            for record in await _read_first_fetch(reader, checkpoint.position.offset, end_offset):
                decode_entry([record], partition_count)
            lag = await lag_monitor.get_ledger_lag(partition, end_offset)
        except LedgerError as error:
            lag = None
            errors.append(f"partition {partition} is rejected: {error}; {COPY_LEDGER_HINT}")
        report.backlogs.append(PartitionLag(ledger_topic.name, partition, end_offset, lag))
    report.add_result("ledger", CheckResult("every partition matches its checkpoint", errors, []))
    report.add_result(_HALT_SUBJECT, CheckResult("", halt_errors, []))


async def _read_first_fetch(
    reader: LedgerReader, start_offset: int, end_offset: int
) -> Sequence[LedgerRecord]:
    """Return the records of one fetch from `start_offset`, or none if the range is empty."""
    async with contextlib.aclosing(reader.read_ledger(start_offset, end_offset)) as fetches:
        return await anext(fetches, [])
