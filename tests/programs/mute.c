/* A library that stands in for the driver's cuLaunchKernel and does nothing, so that millions of launches are quick. */
int cuLaunchKernel(void) { return 0; }
