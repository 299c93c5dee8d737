//! Workers, endpoints, RMA, flush and fence of rucx, over any transport.
