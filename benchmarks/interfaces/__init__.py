"""Each public interface beside what one would write by hand.

A case is a function of a scale, 1 or 10, that returns our call and the hand-written one. The second
is `None` where there is nothing comparable.
"""
