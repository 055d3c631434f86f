"""Windows Agent Arena: a desktop behind two HTTP servers, one in the VM and one that sets tasks up and scores them."""
