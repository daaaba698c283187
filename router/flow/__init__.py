"""Geometry: the sets that learners play in, and searches over a graph."""

from router.flow.polytope import FlowPolytope
from router.flow.sets import LinearSet, Polytope, Simplex

__all__ = ["FlowPolytope", "LinearSet", "Polytope", "Simplex"]
