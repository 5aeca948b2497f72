"""The rules that choose a Mosaic kernel, and those that tuning makes."""

import math

from absl.testing import absltest, parameterized

from jtcoll._cli import tune
from jtcoll._core import kernel_rules
from jtcoll._core.call import Collective
from jtcoll._core.kernel_rules import Rule
from jtcoll._engines import mosaic_table


def chosen(setting, size, nbytes):
    rules = mosaic_table.rules_for(setting, size)[Collective.ALL_REDUCE]
    return next(rule.kernel for rule in rules if rule.covers(nbytes)).removeprefix("all_reduce_")


class RulesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("a", Rule("a")),
        ("a@8", Rule("a", 8)),
        ("a:0-64K", Rule("a", None, 0, 2**16)),
        ("a@2:1025-1G", Rule("a", 2, 1025, 2**30)),
        ("a:3M-", Rule("a", None, 3 * 2**20)),
    )
    def test_reads_what_it_writes(self, text, rule):
        self.assertEqual(kernel_rules.parse(f" {text},,{text} ", ["a"]), [rule, rule])
        self.assertEqual(str(rule), text)

    @parameterized.parameters(
        ("b", "The kernels are a"),
        ("a:64K", "is not KERNEL"),
        ("a@0", "is not KERNEL"),
        ("a:1.5M-", "is not KERNEL"),
        ("a:2K-1K", "covers no size"),
    )
    def test_refuses(self, text, message):
        with self.assertRaisesRegex(ValueError, f"JTCOLL_MOSAIC_KERNELS.*{message}"):
            kernel_rules.parse(text, ["a"])

    def test_the_setting_comes_before_the_defaults(self):
        setting = "all_reduce_packets@4:-1K"
        calls = [(4, 1024), (4, 1025), (3, 8), (4, 2**19), (2, 2**19), (2, 2**20)]
        self.assertEqual(
            [chosen(setting, *call) for call in calls],
            ["packets", "one_shot", "one_shot", "two_shot", "one_shot", "two_shot"],
        )

    def test_tuning_gives_each_size_its_fastest_right_kernel(self):
        names = [f"all_reduce_{each}" for each in ("packets", "one_shot", "two_shot", "in_place")]
        rows = {8: (1, 2, 3, 4), 1024: (1, 2, 3, 4), 4096: (math.inf, 2, 3, 4), 2**20: (9, 4, 3, 2)}
        times = {size: dict(zip(names, row, strict=True)) for size, row in rows.items()}
        self.assertEqual(
            [str(rule).removeprefix("all_reduce_") for rule in tune.rules(times, 4)],
            ["in_place@4:4097-1M", "packets@4:0-1K", "one_shot@4:1025-4K", "two_shot@4:4097-1M"],
        )

    def test_tuning_turns_a_fused_kernel_on_only_where_it_is_right_and_faster(self):
        rows = {1024: (1, 2), 2048: (3, 2), 4096: (1, 2), 8192: (math.inf, 2)}
        names = "all_gather_matmul", tune.SEPARATE
        times = {size: dict(zip(names, row, strict=True)) for size, row in rows.items()}
        self.assertEqual(
            [*map(str, tune.rules(times, 8))],
            ["all_gather_matmul@8:0-1K", "all_gather_matmul@8:2049-4K"],
        )


if __name__ == "__main__":
    absltest.main()
