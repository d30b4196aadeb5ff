"""The race finder finds races."""

import pytest

from tests.kernels import sass

LOOP = """
.L_x_0:
    /*0000*/ {top} ;
    /*0010*/ HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {first_wait} ;
    /*0030*/ HMUL2.BF16_V2 R13, R2, R3 ;
    /*0040*/ HGMMA.64x64x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0 ;
    /*0050*/ WARPGROUP.DEPBAR.LE gsb0, {second_wait} ;
    /*0060*/ @P0 BRA `(.L_x_0) ;
    /*0070*/ {after} ;
    /*0080*/ EXIT ;
"""
SOUND = {"top": "HMUL2.BF16_V2 R9, R2, R3", "first_wait": "0x1", "second_wait": "0x1", "after": "NOP"}


@pytest.mark.parametrize(
    ("change", "culprits"),
    [
        ({}, []),
        ({"second_wait": "0x2"}, ["R9"]),
        ({"first_wait": "0x2"}, ["R13"]),
        ({"top": "LDS.64 R11, [R1]"}, ["R11"]),
        ({"top": "LOP3.LUT P1, R15, R2, 0x1, RZ, 0xc0, !PT"}, ["P1"]),
        ({"top": "ISETP.GE.AND P1, PT, R15, R2, PT"}, []),
        ({"after": "MOV R14, RZ"}, ["R14"]),
    ],
)
def test_writes_to_operands_in_flight(change, culprits):
    program = sass.parse(LOOP.format(**SOUND | change))
    assert [op.operands[0] for op in sass.wgmma_races(program)] == culprits
