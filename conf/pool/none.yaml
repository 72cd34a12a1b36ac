# No pyramid pooling.
{}
