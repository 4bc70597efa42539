# No curves are kept.
{}
