"""Forms that compilers write, in programs small enough to read."""
# ruff: noqa: E501

import pytest

from zoo._analysis.collectives import collectives_in
from zoo._analysis.groups import device_groups
from zoo._analysis.hlo import Module

ROWS, COLUMNS = [[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{}", [list(range(8))]),
        ("{{0,4},{1,5},{2,6},{3,7}}", COLUMNS),
        ("[2,4]<=[8]", ROWS),
        ("[4,2]<=[2,4]T(1,0)", COLUMNS),
        ("mesh['a'=2,'b'=1,'c'=4] {'c'}", ROWS),
        ("mesh['a'=2,'b'=1,'c'=4] {'a','b'}", COLUMNS),
        ("mesh['a'=8] {'a':(1)2}", COLUMNS),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", COLUMNS),
        ("mesh['a'=4,'b'=2], device_ids=(0,4,1,5,2,6,3,7) {'b'}", COLUMNS),
        ("torus(2,4)", None),
    ],
)
def test_group_notations(text, expected):
    assert device_groups(f", replica_groups={text}, dimensions={{0}}", 8) == expected


PROGRAM = """HloModule m

%all-reduce-scatter.1 (p: bf16[8,4]) -> bf16[2,4] {
  %p = bf16[8,4]{1,0:T(8,128)(2,1)} parameter(0)
  %r = bf16[8,4]{1,0} all-reduce(%p), replica_groups=[2,4]<=[8], to_apply=%add
  ROOT %s = bf16[2,4]{1,0} dynamic-slice(%r)
}

%begun (p: f32[3]) -> f32[6] {
  %p = f32[3]{0} parameter(0)
  %g = f32[6]{0} all-gather(%p), replica_groups=[4,2]<=[2,4]T(1,0), frontend_attributes={chain_id="0"}
  ROOT %c = f32[6]{0} custom-call(%g), custom_call_target="AsyncCollectiveStart"
}

%ended (p: f32[3]) -> f32[6] {
  %p = f32[3]{0} parameter(0)
  ROOT %g = f32[6]{0} all-gather(%p), replica_groups=[4,2]<=[2,4]T(1,0), frontend_attributes={chain_id="0"}
}

%wrapped (p: f32[3]) -> f32[3] {
  %p = f32[3]{0} parameter(0)
  ROOT %t = f32[3]{0} all-to-all(%p), replica_groups={}
}

ENTRY %main (a: f32[3], b: bf16[8,4]) -> f32[3] {
  %a = f32[3]{0} parameter(0), metadata={op_name="arrays[0]"}
  %b = bf16[8,4]{1,0} parameter(1)
  %both = (f32[3]{0}, /*index=1*/bf16[8,4]{1,0}) all-reduce(%a, /*index=1*/%b), replica_groups={}
  %go = (f32[3]{0}, f32[3]{0}, u32[], u32[]) collective-permute-start(%a), source_target_pairs={{0,4},{4,0}}
  %went = f32[3]{0} collective-permute-done(%go)
  %f = bf16[2,4]{1,0} fusion(%b), kind=kCustom, calls=%all-reduce-scatter.1
  %f1 = f32[6]{0} fusion(%a), kind=kCustom, calls=%begun
  %f2 = f32[6]{0} fusion(%a), kind=kCustom, calls=%ended
  %w = ((f32[3]{0}), f32[3]{0}) async-start(%a), calls=%wrapped
  %w2 = f32[3]{0} async-done(%w), calls=%wrapped
  %odd = f32[3]{0} all-reduce(%a), replica_groups=torus(2,4)
  ROOT %new = f32[3]{0} all-shuffle(%a), replica_groups=[2,4]<=[8]
}
"""


def test_tuples_async_pairs_fusions_and_unknown_forms():
    module = Module(PROGRAM)
    found = collectives_in(module, {"data": 2, "tensor": 4}, ["model.w"])
    assert [(c.kind, c.axes, c.bytes) for c in found] == [
        ("all-reduce", ("data", "tensor"), 76),
        ("collective-permute", ("data",), 12),
        ("reduce-scatter", ("tensor",), 64),
        ("all-gather", ("data",), 24),
        ("all-to-all", ("data", "tensor"), 12),
        ("all-reduce", ("?",), 12),
        ("all-shuffle", ("tensor",), 12),
    ]
    assert found[3].weights == ("w",)
    assert ["torus" in module.unread[0], "all-shuffle" in module.unread[1]] == [True, True]
