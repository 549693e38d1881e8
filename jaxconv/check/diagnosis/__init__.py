"""Names the fault that explains a wrong output, or else says where its errors lie."""
