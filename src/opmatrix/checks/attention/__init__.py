"""Checks of flashmask_attention. docs/reference/attention.md says what they cover and how they judge."""

from opmatrix.checks.attention import catalogue, contract, refusals, strategies
from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.dropout import drops_weights
from opmatrix.checks.attention.huge import copies_match
from opmatrix.checks.attention.numerics import matches_reference, matches_reference_at_flag_2
from opmatrix.checks.model import Suite, fixed, generated

SUITE = Suite(
    "flashmask_attention",
    [
        *(fixed(id, matches_reference, case) for id, case in catalogue.QUICK.items()),
        *(fixed(id, matches_reference, case, defect=defect) for id, (case, defect) in catalogue.DEFECTS.items()),
        fixed("fallback/flag-2", matches_reference_at_flag_2, Case(140, 140, "causal-document")),
        fixed("options/dropout", drops_weights, Case(140, 64, "full", "aligned")),
        fixed("options/dropout-unmasked", drops_weights, Case(70, 128, "none", "aligned", dim=128)),
        *refusals.CHECKS,
        *catalogue.AGAIN,
        catalogue.EVERY_SIZE,
        catalogue.BROADCAST,
        *contract.CHECKS,
        generated(
            "generated/calls",
            matches_reference,
            Case,
            strategies.cases,
            quick=60,
            full=1000,
            then=strategies.from_the_contract,
        ),
        *(fixed(id, matches_reference, case, profile="full") for id, case in catalogue.FULL.items()),
        *(fixed(id, copies_match, copies, profile="full") for id, copies in catalogue.HUGE.items()),
    ],
)
