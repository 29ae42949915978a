"""The kernels against a float64 reference, with the judge's inputs and tolerances."""

from autoresearch.judge.values import DISTRIBUTIONS
from autoresearch.packages.checks.subject import Subject


def test_the_kernel_is_what_runs(subject: Subject) -> None:
    """Without this, the other tests could pass on the framework's own operation."""
    used = subject.uses_kernel(subject.deal(subject.main_case))
    if subject.export.on_device or not any(shape.lost for shape in subject.operation.shapes):
        assert used != subject.shape.lost, f"it was tuned for {subject.operation.device.name}"


def test_hard_values(subject: Subject) -> None:
    case = subject.main_case
    for distribution in DISTRIBUTIONS + case.own_distributions:
        complaint = subject.complaint(subject.function, subject.deal(case, distribution))
        assert not complaint, f"{case.label}, {distribution} inputs: {complaint}"


def test_awkward_sizes(subject: Subject) -> None:
    for case in subject.cases():
        complaint = subject.complaint(subject.function, subject.deal(case))
        assert not complaint, f"{case.label}: {complaint}"
