"""Finding the layer and the line at which a program first departs from one device's.

Both programs are traced again, with a tap on each module's inputs, outputs and weights (taps.py),
and run one operation at a time (recording.py). The first tap that differs gives the layer
(search.py). Within it, each value is related to one device's, which gives the line (lines.py).
"""

from zoo.testing._locating.search import locate
