# One class of road vehicles; all other boxes are dropped.
merge:
  vehicle: [car, van, truck, bus]
