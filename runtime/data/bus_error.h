// Reading a mapped file that has been cut short, or whose disk has failed, raises SIGBUS.
#ifndef MLC_RUNTIME_DATA_BUS_ERROR_H
#define MLC_RUNTIME_DATA_BUS_ERROR_H

// From here on, that ends the run with a message which names the file.
void bus_errors_catch(void);

#endif
