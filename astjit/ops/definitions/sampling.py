"""Draws from Paddle's random stream."""

from astjit.ops.registry import after, declare

declare("paddle", "rand randn randperm standard_normal uniform", random=True, sized_by=after(0))
declare("paddle", "log_normal normal randint", random=True, sized_by=(2, "shape", "size"))
declare("paddle", "poisson rand_like randint_like randn_like standard_gamma", random=True)
declare("paddle", "bernoulli binomial", random=True, fallible=True)
declare("paddle", "multinomial", random=True, fallible=True, sized_by=after(1))
declare("F", "alpha_dropout feature_alpha_dropout gumbel_softmax rrelu", random=True)
declare("F", "class_center_sample", random=True, fallible=True, sized_by_values=True)
