"""The plots of the HTML report. Each function draws one, from evidence as it is stored."""
