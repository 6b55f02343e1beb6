"""`rtiod demo`: a synthetic drive on which one vehicle learns two signs, and a second one receives them."""
