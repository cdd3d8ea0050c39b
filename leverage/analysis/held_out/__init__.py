"""The routes by which every row or group is left out; `analysis.leave_out` presents them."""
