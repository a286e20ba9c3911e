"""A graph pass under opassay. Run it with `pytest examples` or `opassay run examples`."""

from onnxscript.rewriter import RewriteRule, RewriteRuleSet

import opassay as oa


def rule(name, pattern, replacement):
    # With remove_nodes=True the rewriter raises on Add(-b, -b), and a near miss shows it.
    return RewriteRule(pattern, replacement, name=name, remove_nodes=False)


rules = RewriteRuleSet(
    [
        rule("add a negative", lambda op, x, y: op.Add(x, op.Neg(y)), lambda op, x, y: op.Sub(x, y)),
        rule("take a negative", lambda op, x, y: op.Sub(x, op.Neg(y)), lambda op, x, y: op.Add(x, y)),
    ]
)


@oa.fusion_case(rules, fires=2)
def negatives():
    return """<ir_version: 10, opset_import: ["": 20]>
        negatives (float[4, 4] a, float[4, 4] b, float[4, 4] c) => (float[4, 4] y) {
            minus_b = Neg(b)  sum = Add(a, minus_b)  minus_c = Neg(c)  y = Sub(sum, minus_c) }"""
